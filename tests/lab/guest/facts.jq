# Turns a stream of events, or of reports, into lines of "JOB FACT". A report gives only what is new.

def line(job; words): select(job != null) | [job, (words | values | tostring)] | join(" ");

def of_event:
  if .processes then . as $event | .processes[] | line(.job; "event", $event.event, $event.device, "rank", .rank)
  else line(.job; "event", .event, (.rank | values | "rank", .), .transport, .cause)
  end;

def of_report:
  (.jobs[] | line(.job; "job", .state)),
  (.qps as $qps | .processes[] | . as $process |
    line(.job; "rank", .rank, .visibility, .coverage.source, .coverage.method),
    (select(.activity) | line(.job; "rank", .rank, "is", .activity, .library)),
    (select(.kernel_qps | length > 0) | line(.job; "rank", .rank, "has kernel QPs")),
    ($qps[] | select(.pid == $process.pid) | line($process.job; "qp rank", $process.rank, .transport, .state)));

foreach inputs as $input ({now: []};
  if $input.event then {new: [$input | of_event]}
  else ([$input | of_report] | unique) as $now | {$now, new: ($now - .now)}
  end;
  .new[])
