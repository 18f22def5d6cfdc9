"""One job as independent parts, which share nothing but storage, and joining them again."""
