"""PULSELoCo: trainers send what the gate lets through, and a merge takes the outer step."""
