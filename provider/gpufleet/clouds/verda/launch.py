"""Buys one instance from Verda."""

import threading

from gpufleet.clouds.errors import before_purchase
from gpufleet.clouds.marks import marked_machine, marks_of
from gpufleet.clouds.verda.api import Api, Json, ref_of
from gpufleet.clouds.verda.aux_resources import KEY, SCRIPT, find_or_create, os_disk_name
from gpufleet.clouds.verda.capabilities import CAPABILITIES
from gpufleet.clouds.verda.market import Market
from gpufleet.clouds.verda.storage import check_launchable
from gpufleet.clouds.verda.tags import tag_list
from gpufleet.model.cloud import LaunchRequest, Machine


class Launches:
    def __init__(self, api: Api, market: Market) -> None:
        self._api, self._market = api, market
        self._lock = threading.Lock()  # or launches at the same time would each make a key

    def launch(self, request: LaunchRequest) -> Machine:
        api, offer = self._api, request.offer
        with before_purchase():
            spec = self._prepare(request)
        marks = marks_of(request, api.account.user or "root", api.clock.now())
        made = api.create(
            "/instances", spec | {"tags": tag_list({**api.account.tags, **request.tags, **marks})}
        )
        machine = marked_machine(
            ref_of(offer.region, made),
            marks,
            instance_type=offer.instance_type,
            state="pending",
            spot=offer.spot,
        )
        assert machine
        return machine

    def _prepare(self, request: LaunchRequest) -> Json:
        """Makes what the instance needs beforehand, and returns all of its request but the tags."""
        api, offer, (slot,) = self._api, request.offer, request.slots
        check_launchable(api, request.disks)
        os_disk = {
            "name": os_disk_name(request.owner, offer.region, request.token, slot),
            "size": max(offer.shape.disk_gb or 0, CAPABILITIES.volume_rule.min_gb),
        }
        if offer.spot:  # Verda refuses this on demand
            os_disk["on_spot_discontinue"] = "delete_permanently"
        spec = {
            "instance_type": offer.instance_type,
            "location_code": offer.region,
            "is_spot": offer.spot,
            "image": self._market.image(offer.instance_type, request.image),
            "hostname": f"{request.fleet}-{slot}",
            "description": f"gpufleet {request.fleet}-{slot}",
            "os_volume": os_disk,
            "existing_volumes": [disk.id for disk in request.disks],
        }
        with self._lock:
            spec["ssh_key_ids"] = [find_or_create(api, KEY, request, request.public_key)]
            if script := request.startup_script:
                text = f"{script}\n" if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
                spec["startup_script_id"] = find_or_create(api, SCRIPT, request, text)
        return spec
