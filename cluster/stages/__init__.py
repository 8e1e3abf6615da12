"""One model across several devices: a line of stages, each with a slice of its layers."""
