"""Drawing on images, matplotlib figures and HTML pages."""
