"""A model as a flat list of ops, which every back end runs."""
