//! With the `sppark` feature, compiles our instantiation of sppark's templates.

fn main() {
    println!("cargo::rerun-if-changed=cuda");
    #[cfg(feature = "sppark")]
    sppark::build::ccmd()
        .define("FEATURE_BLS12_381", None)
        .define("__BLST_PORTABLE__", None)
        .file("cuda/sppark.cu")
        .compile("peers_sppark");
}
