"""Pages, figures and tables as files."""
