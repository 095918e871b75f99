"""The steps that recipes call, from selecting data to scoring. They take values and typed settings, not a config."""
