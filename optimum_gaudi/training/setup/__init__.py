"""From flags to a configured model and a plan."""
