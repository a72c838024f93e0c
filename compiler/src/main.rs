// The interpreter gets the same allocator as a compiled pipeline.
#[global_allocator]
static ALLOCATOR: flowc_runtime::dataflow::Allocator = flowc_runtime::dataflow::Allocator;

fn main() -> std::process::ExitCode {
    flowc::main()
}
