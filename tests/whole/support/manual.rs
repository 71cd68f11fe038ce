//! The commands that a page of the manual shows.

/// Each fenced block's language and text, without the indentation of a list.
pub fn blocks(page: &str) -> Vec<(String, String)> {
    let block = |fenced: &str| {
        let (language, text) = fenced.split_once('\n').unwrap();
        let (text, indentation) = text.rsplit_once('\n').unwrap();
        let lines = text.lines().map(|line| line.strip_prefix(indentation).unwrap_or(line));
        (language.to_owned(), lines.collect::<Vec<_>>().join("\n"))
    };
    page.split("```").skip(1).step_by(2).map(block).collect()
}
