import json
import sys

from . import serve

worker, arguments, reports = sys.argv[1:]
serve(worker, json.loads(arguments), reports)
