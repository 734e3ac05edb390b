//! NVRTC: finding the library, and compiling one program with it.

use std::{
    ffi::{CStr, CString},
    path::PathBuf,
    ptr,
    sync::OnceLock,
};

use cudarc::nvrtc::sys::{self, nvrtcResult::NVRTC_SUCCESS};

use crate::{Error, Result};

/// The folder for compiled kernels and for a private copy of NVRTC.
pub(super) fn cache_folder() -> Option<PathBuf> {
    std::env::var_os("TOKWREN_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("tokwren")))
}

/// Whether one of NVIDIA's libraries can be loaded, by any of these names. cudarc's own test is left out of a build in
/// which another crate, such as candle, has it link them.
pub(super) fn is_present(names: &[&str]) -> bool {
    // SAFETY: the library is NVIDIA's. It stays loaded, for cudarc to find again.
    names.iter().any(|&name| unsafe { libloading::Library::new(name) }.map(std::mem::forget).is_ok())
}

/// The proof that NVRTC is loaded.
#[derive(Clone, Copy)]
pub(super) struct Nvrtc {
    pub version: (i32, i32),
}

impl Nvrtc {
    /// Loads the copy in the cache folder if there is one, and the system's if not. A driver for CUDA `driver_major`
    /// cannot run the code of a later major version.
    pub fn load(driver_major: i32) -> Result<Self> {
        static PRIVATE_COPY: OnceLock<Vec<libloading::Library>> = OnceLock::new();
        let (package, libraries) = match driver_major {
            12 => (
                "nvidia-cuda-nvrtc-cu12==12.9.*",
                ["cuda_nvrtc/lib/libnvrtc-builtins.so.12.9", "cuda_nvrtc/lib/libnvrtc.so.12"],
            ),
            _ => ("nvidia-cuda-nvrtc==13.0.*", ["cu13/lib/libnvrtc-builtins.so.13.0", "cu13/lib/libnvrtc.so.13"]),
        };
        let (folder, mut version) = (cache_folder().map(|folder| folder.join("nvrtc")), (0, 0));
        // SAFETY: these libraries are NVIDIA's, and no call is made unless one is there.
        unsafe {
            // Once they are loaded by path, a search by name finds them.
            PRIVATE_COPY.get_or_init(|| {
                let paths =
                    folder.iter().flat_map(|folder| libraries.map(|library| folder.join("nvidia").join(library)));
                paths.filter_map(|path| libloading::Library::new(path).ok()).collect()
            });
            if is_present(&["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "nvrtc64_130_0.dll"]) {
                sys::nvrtcVersion(&mut version.0, &mut version.1);
            }
        }
        if (12..=driver_major).contains(&version.0) {
            return Ok(Self { version });
        }
        let problem = match version.0 {
            0 => "CUDA needs NVRTC".into(),
            major => {
                format!("NVRTC {major} does not suit a driver for CUDA {driver_major}; take it off the library path")
            }
        };
        let folder = folder.unwrap_or_else(|| "$TOKWREN_CACHE/nvrtc".into());
        Err(Error::NoCompiler(format!("{problem}; install one with: pip install --target {folder:?} \"{package}\"")))
    }

    /// Compiles the first of `files`, which includes the others, to a cubin or to PTX. An error is the compiler's log.
    pub fn compile(self, files: &[(&str, &str)], options: &[String], ptx: bool) -> Result<Vec<u8>, String> {
        fn strings<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<CString>, String> {
            texts.map(|text| CString::new(text).map_err(|error| error.to_string())).collect()
        }
        let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();
        let (names, texts) = (strings(files.iter().map(|file| file.0))?, strings(files.iter().map(|file| file.1))?);
        let options = strings(options.iter().map(String::as_str))?;
        let (names, texts, options) = (pointers(&names), pointers(&texts), pointers(&options));

        // SAFETY: every pointer is to a string that outlives the calls, and each output has the size asked for.
        unsafe {
            let (mut program, headers) = (ptr::null_mut(), files.len() as i32 - 1);
            let created = sys::nvrtcCreateProgram(
                &mut program,
                texts[0],
                names[0],
                headers,
                texts[1..].as_ptr(),
                names[1..].as_ptr(),
            );
            if created != NVRTC_SUCCESS {
                return Err(format!("{created:?}"));
            }
            let output = |size_of: unsafe fn(_, _) -> _, get: unsafe fn(_, _) -> _| {
                let mut size = 0;
                size_of(program, &raw mut size);
                let mut bytes = vec![0u8; size];
                get(program, bytes.as_mut_ptr().cast());
                bytes
            };
            let result = match sys::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()) {
                NVRTC_SUCCESS if ptx => Ok(output(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)),
                NVRTC_SUCCESS => Ok(output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)),
                failure => {
                    let log = output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
                    Err(format!(
                        "{failure:?}\n{}",
                        CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy()
                    ))
                }
            };
            sys::nvrtcDestroyProgram(&mut program);
            result
        }
    }
}
