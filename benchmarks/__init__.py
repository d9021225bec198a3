"""Speed, memory and quality figures, each beside a reference from the same run."""
