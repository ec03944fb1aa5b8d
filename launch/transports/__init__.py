"""NCCL, Gloo and MPI, each behind the Transport interface."""
