"""The dashboard's page: plain modules and styles, with no build step."""
