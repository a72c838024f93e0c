// The interpreter gets the same allocator as a compiled pipeline.
#[global_allocator]
static ALLOCATOR: flowc_runtime::Allocator = flowc_runtime::Allocator;

fn main() -> std::process::ExitCode {
    flowc::main()
}
