//! Keeps the requests to one device within the bound on firmware commands, and gives each a deadline.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use crate::ports::firmware::TokenBucket;
use sys::pool::lock;

/// Calls for one purpose that may be unanswered at a time.
const MAX_OUTSTANDING: usize = 4;
/// A request for one QP that would wait longer for its turn is dropped, which bounds the threads that wait.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

/// What all requests to one device share.
pub struct Pacer {
    bucket: Mutex<TokenBucket>,
    /// Locked for the length of a list, since each list under way has a batch that is not charged yet.
    pub list_calls: Mutex<Calls>,
    /// Counted apart, so that many requests for single QPs do not make a list fail.
    pub single_calls: Calls,
}

impl Pacer {
    pub fn of(device: &str) -> Arc<Self> {
        static ALL: Mutex<BTreeMap<String, Arc<Pacer>>> = Mutex::new(BTreeMap::new());

        let new = || {
            let bucket = Mutex::new(TokenBucket::full(Instant::now()));
            Arc::new(Self { bucket, list_calls: Mutex::default(), single_calls: Calls::default() })
        };
        lock(&ALL).entry(device.to_owned()).or_insert_with(new).clone()
    }

    /// Charges commands that the kernel has already issued.
    pub fn charge(&self, commands: u32) {
        lock(&self.bucket).charge(Instant::now(), commands);
    }

    /// Waits until what has been charged so far is paid for.
    pub fn wait(&self) {
        let wait = lock(&self.bucket).wait(Instant::now());
        std::thread::sleep(wait);
    }

    /// Charges one command, and waits for its turn.
    pub fn wait_for_one(&self) -> Result<()> {
        let mut bucket = lock(&self.bucket);
        let now = Instant::now();
        let wait = bucket.wait(now);
        if wait > LONGEST_QUEUE {
            return Err(Error::other("too many requests for QPs are waiting"));
        }
        bucket.charge(now, 1);
        drop(bucket);
        std::thread::sleep(wait);
        Ok(())
    }
}

/// Counts calls that have not returned: the thread of each holds a reference.
#[derive(Default)]
pub struct Calls(Arc<()>);

impl Calls {
    /// The kernel waits for the firmware inside `send` and `recv`, where no socket timeout reaches: hence a thread.
    pub fn within<T: Send + 'static>(
        &self,
        deadline: Duration,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let silent = || Error::new(ErrorKind::TimedOut, "the device does not answer over RDMA netlink");
        let outstanding = self.0.clone();
        if Arc::strong_count(&outstanding) - 1 > MAX_OUTSTANDING {
            return Err(silent());
        }
        let (outbox, answer) = mpsc::channel();
        std::thread::Builder::new().name("netlink".into()).spawn(move || {
            let result = call();
            drop(outstanding);
            let _ = outbox.send(result);
        })?;
        answer.recv_timeout(deadline).map_err(|_| silent())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_device_times_out_gathers_few_threads_and_delays_no_other() {
        let firmware = Arc::new(Mutex::new(()));
        let _hung = firmware.lock().unwrap();
        for _ in 0..20 {
            let firmware = firmware.clone();
            let call = move || Ok(firmware.lock().is_ok());
            let answer = Pacer::of("hung_0").single_calls.within(Duration::from_millis(1), call);
            assert_eq!(answer.unwrap_err().kind(), ErrorKind::TimedOut);
        }
        assert_eq!(Arc::strong_count(&firmware), 1 + MAX_OUTSTANDING);
        assert_eq!(Pacer::of("well_0").single_calls.within(Duration::from_secs(90), || Ok(7)).unwrap(), 7);
    }

    #[test]
    fn single_qps_keep_to_the_rate_and_a_flood_of_them_is_refused() {
        let started = Instant::now();
        (0..126).for_each(|_| Pacer::of("asked_0").wait_for_one().unwrap());
        assert!(started.elapsed() >= Duration::from_millis(500));
        Pacer::of("asked_0").charge(1_000_000);
        assert!(Pacer::of("asked_0").wait_for_one().is_err());
        assert!(Pacer::of("asked_1").wait_for_one().is_ok());
    }
}
