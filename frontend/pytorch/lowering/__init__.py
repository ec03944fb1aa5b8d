"""ATen ops become ops of the IR."""
