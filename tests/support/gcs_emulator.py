"""gcp-storage-emulator, with the one precondition that it lacks and pulse needs: gcs_emulator.py PORT."""

import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound

handle, one_at_a_time = server.Router.handle, threading.Lock()


def handle_in_turn(router, method):
    with one_at_a_time:
        handle(router, method)


def insert_if_absent(request, response, storage):
    if request.query.get("ifGenerationMatch") == ["0"]:
        try:
            storage.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"])
        except NotFound:
            pass
        else:
            response.status = HTTPStatus.PRECONDITION_FAILED
            return response.json({"error": {"code": 412, "message": "conditionNotMet"}})
    return server.objects.insert(request, response, storage)


if __name__ == "__main__":
    server.Router.handle = handle_in_turn
    for _, handlers in server.HANDLERS:
        if handlers.get("POST") is server.objects.insert:
            handlers["POST"] = insert_if_absent
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
    threading.Event().wait()
