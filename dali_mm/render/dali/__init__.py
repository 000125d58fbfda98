"""The renderer that makes pixels with DALI operators, on a GPU or on the CPU."""
