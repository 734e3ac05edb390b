//! What can go wrong.

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A wrong shape, dtype, layout or option. Nothing was written.
    #[error("{op}: {message}")]
    Invalid {
        /// The call that refused.
        op: &'static str,
        /// The argument at fault, its value, and what was expected.
        message: String,
    },
    /// The back end has no device to run on.
    #[error("{0}")]
    NoDevice(String),
    /// There is a device, but not the run-time compiler that builds its kernels.
    #[error("{0}")]
    NoCompiler(String),
    /// The back end could not provide the memory.
    #[error("out of memory: could not allocate {bytes} bytes")]
    OutOfMemory {
        /// The size of the failed allocation.
        bytes: usize,
    },
    /// The call is valid, but too large for this device. Nothing was written.
    #[error("{what} needs {bytes} bytes, and the device's limit is {most}")]
    DeviceLimit {
        /// What is too large.
        what: String,
        /// Its size.
        bytes: usize,
        /// The limit, in bytes.
        most: usize,
    },
    /// A kernel did not compile.
    #[error("kernel {kernel} did not compile: {log}")]
    Compile {
        /// The kernel and its configuration.
        kernel: String,
        /// What the compiler printed.
        log: String,
    },
    /// The driver or the operating system reported a failure.
    #[error("{0}")]
    Device(String),
}

/// Returns [`Error::Invalid`] for `op`, with a formatted message, unless `condition` holds.
macro_rules! require {
    ($op:expr, $condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid { op: $op, message: format!($($message)+) });
        }
    };
}
pub(crate) use require;
