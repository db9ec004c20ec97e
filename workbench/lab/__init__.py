"""Judge a change to a model or a kernel: is it right, how fast is it, and what does it cost in quality?"""
