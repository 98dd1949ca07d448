"""The dtypes that users can name. The command line reads this without importing torch."""

DTYPES = ("float32", "bfloat16", "float16", "float64")
