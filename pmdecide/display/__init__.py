"""Text, HTML and figures, made from plain data."""
