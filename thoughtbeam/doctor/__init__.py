"""`thoughtbeam doctor`: checks a host and a model, and on a GPU compares our kernels with vLLM's."""
