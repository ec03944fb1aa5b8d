"""Users' programs become a Fusion."""
