fn main() {
    rowfuse_builder::build();
}
