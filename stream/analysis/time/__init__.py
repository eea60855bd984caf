"""Where a device's time went: busy or idle, why, and in which step."""
