"""Models: opening, fetching, converting and making them, and their tokenizers."""
