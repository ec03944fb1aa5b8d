"""nvFuser's API: `FusionDefinition`, and the names around it."""
