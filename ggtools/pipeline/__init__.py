"""Writing files: a plan fixes every byte's place from headers, then tasks fill them in."""
