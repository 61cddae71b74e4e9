//! Turns Ctrl-C and `SIGTERM` into a flag, for as long as a run can save.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tefra::{Error, ErrorKind, Result};

/// How long further signals count as the first: `timeout` and some shells send each one twice.
const DEBOUNCE: Duration = Duration::from_secs(1);

/// What the handlers use. They cannot be taken out again, so there is one of these.
struct Flags {
    received: Arc<AtomicBool>,
    ends_process: Arc<AtomicBool>,
    /// The live [`Interrupts`].
    guards: Mutex<usize>,
}

impl Flags {
    fn install() -> io::Result<Self> {
        let flags = Self { received: Arc::default(), ends_process: Arc::new(true.into()), guards: Mutex::new(0) };
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, flags.ends_process.clone())?;
            flag::register(signal, flags.received.clone())?;
        }
        let (received, ends_process) = (flags.received.clone(), flags.ends_process.clone());
        let watch = move || {
            let mut had_received = false;
            loop {
                thread::sleep(DEBOUNCE / 2);
                let has_received = received.load(SeqCst);
                ends_process.fetch_or(had_received && has_received, SeqCst);
                had_received = has_received;
            }
        };
        thread::Builder::new().name("tefra-interrupts".into()).spawn(watch)?;
        Ok(flags)
    }
}

/// Signals are caught while one of these lives.
pub struct Interrupts(&'static Flags);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        static FLAGS: OnceLock<io::Result<Flags>> = OnceLock::new();
        let flags = FLAGS.get_or_init(Flags::install).as_ref();
        let flags = flags.map_err(|cause| Error::new(ErrorKind::Io, format!("Ctrl-C cannot be caught: {cause}")))?;
        let mut guards = flags.guards.lock().unwrap_or_else(PoisonError::into_inner);
        if *guards == 0 {
            flags.received.store(false, SeqCst);
            flags.ends_process.store(false, SeqCst);
        }
        *guards += 1;
        Ok(Self(flags))
    }

    pub fn received(&self) -> bool {
        self.0.received.load(SeqCst)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        let mut guards = self.0.guards.lock().unwrap_or_else(PoisonError::into_inner);
        *guards -= 1;
        self.0.ends_process.fetch_or(*guards == 0, SeqCst);
    }
}
