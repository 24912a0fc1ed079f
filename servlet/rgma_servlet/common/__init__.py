"""Settings, the clock, background jobs and other code that every layer may use."""
