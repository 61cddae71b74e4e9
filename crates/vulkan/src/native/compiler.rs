//! The driver's own PTX compiler, called directly.
//!
//! `vkCreateCuModuleNVX` takes PTX too, but compiles under one lock, and gives nothing back to cache. The library that it
//! calls has the entry points of NVIDIA's documented PTX Compiler API, which any number of threads may use at once.

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

type Handle = *mut c_void;
type Status = c_int;

/// The pair of calls that gives the size of an output, and then its bytes.
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    read: unsafe extern "C" fn(Handle, *mut u8) -> Status,
}

pub struct PtxCompiler {
    create: unsafe extern "C" fn(*mut Handle, usize, *const u8) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, *const *const c_char) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    program: Output,
    errors: Output,
    _library: Library,
}

impl Output {
    /// # Safety
    /// The handle must be live, and this thread's alone.
    unsafe fn of(&self, handle: Handle) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the second call writes as many bytes as the first has said, and for a log a final zero.
        unsafe {
            (self.size)(handle, &mut size);
            let mut bytes = vec![0; size + 1];
            (self.read)(handle, bytes.as_mut_ptr());
            bytes.truncate(size);
            bytes
        }
    }
}

impl PtxCompiler {
    /// The one that is installed with the driver, if any.
    pub fn installed() -> Option<&'static Self> {
        static INSTALLED: LazyLock<Option<PtxCompiler>> = LazyLock::new(|| PtxCompiler::load().ok());
        INSTALLED.as_ref()
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the driver loads this library itself, and the signatures are those of `nvPTXCompiler.h`.
        unsafe {
            let library = Library::new("libnvidia-ptxjitcompiler.so.1")?;
            let output = |name: &str| {
                let [size, read] = ["Size", ""].map(|suffix| format!("nvPTXCompilerGet{name}{suffix}"));
                Ok(Output { size: *library.get(size.as_bytes())?, read: *library.get(read.as_bytes())? })
            };
            Ok(Self {
                create: *library.get(b"nvPTXCompilerCreate")?,
                compile: *library.get(b"nvPTXCompilerCompile")?,
                destroy: *library.get(b"nvPTXCompilerDestroy")?,
                program: output("CompiledProgram")?,
                errors: output("ErrorLog")?,
                _library: library,
            })
        }
    }

    /// A cubin for Hopper, or the compiler's errors.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>, String> {
        let (mut handle, options) = (std::ptr::null_mut(), [c"--gpu-name=sm_90a".as_ptr()]);
        // SAFETY: the handle is this call's alone, and is used only between its creation and its end.
        unsafe {
            let status = (self.create)(&mut handle, source.len(), source.as_ptr());
            if status != 0 {
                return Err(format!("nvPTXCompilerCreate gave {status}"));
            }
            let result = match (self.compile)(handle, options.len() as c_int, options.as_ptr()) {
                0 => Ok(self.program.of(handle)),
                _ => Err(String::from_utf8_lossy(&self.errors.of(handle)).trim_end_matches(['\0', '\n']).into()),
            };
            (self.destroy)(&mut handle);
            result
        }
    }
}
