"""The renderer that computes pixels with DALI operators, on a GPU or on the CPU."""
