"""The ops that both front ends record: `fd.ops`."""
