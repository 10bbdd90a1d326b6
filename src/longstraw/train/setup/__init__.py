"""Everything that happens between the settings and the first step."""
