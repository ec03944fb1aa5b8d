"""Programs as data: values, ops, loop transforms, meshes and layouts."""
