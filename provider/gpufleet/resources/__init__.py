"""Dynamic resources. Pulumi state names these modules and classes, so they never move."""
