"""The one loop under Python calls, jobs and the server. It knows requests, and no model, file or socket."""
