"""Things that can run a trial: our engine, llama-cpp-python, and llama.cpp's programs."""
