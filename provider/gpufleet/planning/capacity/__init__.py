"""Which nodes stay, go and are bought. The Offers and Launch resources carry this out."""
