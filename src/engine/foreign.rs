//! Vendors' C libraries. They are loaded at run time, so that one binary starts on every host.
#![allow(unsafe_code)]

use std::io;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

/// Loads the first of these files that exists, for good.
pub fn load(files: &[&str]) -> io::Result<()> {
    // SAFETY: these are the vendors' own libraries, whose initialisers are made to run at any time.
    let open = |file: &&str| unsafe { Library::open(Some(*file), RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE) }.ok();
    let missing = || io::Error::new(io::ErrorKind::NotFound, format!("{} cannot be loaded", files[0]));
    files.iter().find_map(open).map(drop).ok_or_else(missing)
}

/// Looks a function up as the linker would, so that a preloaded library comes first.
///
/// # Safety
/// `F` is the type of that function.
pub unsafe fn function<F: Copy>(name: &str) -> io::Result<F> {
    // SAFETY: the caller vouches for the type, and no library is ever unloaded.
    let found = unsafe { Library::this().get::<F>(name) };
    let lacking = |_| io::Error::new(io::ErrorKind::Unsupported, format!("the installed library has no {name}"));
    found.map(|symbol| *symbol).map_err(lacking)
}

/// C structures of numbers and nullable pointers.
pub trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait stays inside the engine, and is implemented only for types whose every field may be zero.
        unsafe { std::mem::zeroed() }
    }
}

/// Declares C functions. Each becomes an unsafe function of the same name, which fails where the library lacks it.
macro_rules! c_functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the library's own declarations")]
        pub(super) unsafe fn $name($($argument: $kind),*) -> std::io::Result<$result> {
            // SAFETY: the type is the library's, and the caller keeps the function's rules.
            unsafe {
                let call = $crate::engine::foreign::function::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($name))?;
                Ok(call($($argument),*))
            }
        }
    )*};
}
pub(super) use c_functions;

/// Declares C constants and structures under their own names. In tests, `declarations` lists each as a C expression
/// with its value, so that none can escape the check against the headers.
macro_rules! c_declarations {
    (
        $(const $constant:ident: $number:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident: $kind:ty,)* })*
    ) => {
        $(pub(super) const $constant: $number = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types, reason = "the library's own name")]
            pub(super) struct $name { $(pub(super) $field: $kind,)* }

            impl $crate::engine::foreign::Plain for $name {}
        )*

        #[cfg(test)]
        pub(super) fn declarations() -> Vec<(String, usize)> {
            vec![
                $((stringify!($constant).to_owned(), $constant as usize),)*
                $($(
                    (format!("offsetof(struct {}, {})", stringify!($name), stringify!($field)), std::mem::offset_of!($name, $field)),
                    (format!("sizeof((struct {} *)0)->{}", stringify!($name), stringify!($field)), size_of::<$kind>()),
                )*)*
            ]
        }
    };
}
pub(super) use c_declarations;

/// Has the C compiler confirm each expression's value. Returns false where the preamble itself does not compile.
#[cfg(test)]
pub fn confirm(preamble: &str, facts: &[(String, usize)]) -> bool {
    use std::{
        io::Write,
        process::{Command, Stdio},
    };

    let compile = |source: &str| {
        let mut command = Command::new("cc");
        let mut compiler =
            command.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        compiler.wait_with_output().unwrap()
    };
    if !compile(preamble).status.success() {
        writeln!(io::stderr(), "skipped a check of declarations: this does not compile here: {preamble:?}").unwrap();
        return false;
    }
    let assertion = |(expression, value): &(String, usize)| format!("_Static_assert({expression} == {value}, \"\");\n");
    let compiled =
        compile(&format!("#include <stddef.h>\n{preamble}\n{}", facts.iter().map(assertion).collect::<String>()));
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    true
}
