"""The only code that touches llama.cpp. What would abort it raises a Python error here first."""
