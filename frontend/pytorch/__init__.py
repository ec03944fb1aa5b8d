"""The PyTorch front end: a function is captured as ATen ops, which become a Fusion."""
