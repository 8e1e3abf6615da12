"""Running a request, whichever API it came by."""
