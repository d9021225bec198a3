"""Lambda, through its REST API."""
