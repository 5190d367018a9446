"""The steps of an image's build that run in the launcher's environment. The tools read their own files here."""
