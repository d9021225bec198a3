"""What protects a volume's disk, where it is made, and where it is attached."""
