fn main() -> std::process::ExitCode {
    rdmascope::main()
}
