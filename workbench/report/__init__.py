"""Pages to share: notebooks and result files as HTML that needs no network and names nobody."""
