"""Group relative policy optimization, as TRL defines it."""
