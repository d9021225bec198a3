"""Fake vendor tools, which give a test host GPUs and faults."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import NamedTuple

# Shell and awk, since tests call these hundreds of times.
_PRELUDE = """#!/bin/sh
data="$0.d"
PATH=/usr/bin:/bin
[ -e "$data/hang" ] && exec sleep 600
[ -e "$data/failure" ] && { cat "$data/failure"; exit 9; }
"""
_CSV_TOOL = """
table=table status=0
case "$1" in --query-compute-apps=*) table=processes;; esac
[ -e "$data/fallen" ] && { cat "$data/fallen"; status=15; }
case "$1" in
--query-*=*)
    exec awk -F'|' -v wanted="${1#*=}" -v status="$status" '
        NR == 1 { for (i = 1; i <= NF; i++) column[$i] = i; count = split(wanted, names, ",")
                  for (i = 1; i <= count; i++) if (!(names[i] in column)) {
                      print "Field \\"" names[i] "\\" is not a valid field to query."; status = 2; exit }
                  next }
        { line = $column[names[1]]; for (i = 2; i <= count; i++) line = line ", " $column[names[i]]
          print line }
        END { exit status }
    ' "$data/$table";;
-L) cat "$data/list"; exit $status;;
-q) cat "$data/xml"; exit $status;;
topo) exec cat "$data/topology";;
*) exit 2;;
esac
"""
_PRINTER = 'exec cat "$data/output"\n'
_AMD_TOOL = """
case "$1" in
static) exec cat "$data/output";;
process) exec cat "$data/processes";;
*) exit 2;;
esac
"""
_BODIES = {"nvidia": _CSV_TOOL, "intel": _CSV_TOOL, "amd": _AMD_TOOL}
_TOOLS = {
    "nvidia": "nvidia-smi",
    "amd": "amd-smi",
    "intel": "hl-smi",
    "tenstorrent": "tt-smi",
    "google": "tpu-info",
}
_MODELS = {
    "nvidia": ("NVIDIA H100 80GB HBM3", 81559),
    "amd": ("AMD Instinct MI300X", 196592),
    "intel": ("HL-225", 98304),
    "tenstorrent": ("n300", 24576),
    "google": ("v5e", 16384),
}


class _Process(NamedTuple):
    gpu: int
    pid: int
    memory_mib: int | None
    name: str
    slice: int | None
    kind: str


def _or_unknown(value):
    return "[N/A]" if value is None else value


def _element(tag, *children, **fields):
    inner = [*(f"<{key}>{value}</{key}>" for key, value in fields.items()), *children]
    return "\n".join([f"<{tag}>", *inner, f"</{tag}>"])


class FakeGpus:
    """Writes a vendor's tool into `folder`, which goes on a host's PATH. UUIDs are unique to the folder.

    Give two hosts the same `machine` for two shims to see the same GPUs. `islands` splits the GPUs
    into that many NVLink islands, each on a NUMA node of its own. `plain` is a tool that knows only the
    oldest fields. `models` lists each GPU's name and memory, for a host whose GPUs differ. Two of these in
    one folder make a host with two vendors.

    The methods take effect at once, and know a GPU by the index that it had at first.
    """

    def __init__(
        self,
        folder,
        count=2,
        vendor="nvidia",
        name=None,
        memory_mib=None,
        *,
        machine=None,
        islands=0,
        plain=False,
        models=None,
    ):
        count = len(models) if models else count
        self.folder, self.vendor, self.count = Path(folder), vendor, count
        self.name, self.memory_mib = name or _MODELS[vendor][0], memory_mib or _MODELS[vendor][1]
        self._models = models or [(self.name, self.memory_mib)] * count
        self._readings, self._processes, self._slices = {}, [], {}
        self._islands, self._plain, self._tool = islands, plain, _TOOLS[vendor]
        seeds = (f"{machine or self.folder.resolve()}/{index}".encode() for index in range(count))
        self._ids = [uuid.UUID(bytes=hashlib.sha256(seed).digest()[:16]) for seed in seeds]
        self.uuids = [f"GPU-{value}" for value in self._ids]
        self._install(self._tool, _BODIES.get(vendor, _PRINTER))
        self._install("dmesg", _PRINTER)
        self.heal()

    def heal(self):
        """Ends every fault."""
        self._gone, self._fallen, self._cells = set(), set(), {}
        for fault in ("hang", "failure", "fallen"):
            (self.folder / f"{self._tool}.d" / fault).unlink(missing_ok=True)
        (self.folder / "dcgmi").unlink(missing_ok=True)
        self._write("dmesg", "output", "")
        self._publish()

    def fail(self, message="Failed to initialize NVML: Driver/library version mismatch"):
        self._write(self._tool, "failure", message + "\n")

    def hang(self):
        self._write(self._tool, "hang", "")

    def use(self, index, percent, memory_mib=0):
        """Sets a GPU's utilisation and its memory in use, which are 0 at first. None reads as `[N/A]`."""
        self._readings[index] = (percent, memory_mib)
        self._publish()

    def start_process(self, index, pid, memory_mib, name="python", *, slice=None, kind="C"):
        """Lists a process on a GPU, or on its slice of that number. One of kind G does only graphics."""
        self._processes.append(_Process(index, pid, memory_mib, name, slice, kind))
        self._publish()

    def end_processes(self):
        self._processes = []
        self._publish()

    def mig(self, index, profiles):
        """Cuts a GPU into slices such as `1g.10gb`, and returns their UUIDs. None turns MIG off.

        A profile of None leaves that place empty, as after one slice has been destroyed.
        """
        self._slices.pop(index, None)
        if profiles is not None:
            self._slices[index] = [
                (place, profile, f"MIG-{uuid.uuid5(self._ids[index], f'{place}/{profile}')}")
                for place, profile in enumerate(profiles)
                if profile
            ]
        self._publish()
        return [name for _, _, name in self._slices.get(index, [])]

    def lose_gpu(self, index=None):
        """Removes a GPU, by default the last. The tool numbers the rest from 0 again."""
        self._gone.add(self._present()[-1] if index is None else index)
        self._publish()

    def fall_off(self, index):
        """Has a GPU fall off the bus. nvidia-smi complains of it, lists the rest as they were, and fails."""
        self._fallen.add(index)
        lines = (
            f"Unable to determine the device handle for GPU{n}: {self._bus(n).upper()}: Unknown Error\n"
            for n in sorted(self._fallen)
        )
        self._write(self._tool, "fallen", "".join(lines))
        self._publish()

    def ecc_error(self, index=0):
        self._set(index, "ecc.errors.uncorrected.volatile.total", 2)

    def remap(self, index=0, failed=False):
        self._set(index, "remapped_rows.failure" if failed else "remapped_rows.pending", 1)

    def fabric(self, state, status, index=0):
        self._cells[index, "fabric.state"] = state
        self._set(index, "fabric.status", status)

    def xid(self, code, index=0):
        self._write("dmesg", "output", f"[  812.4] NVRM: Xid (PCI:{self._bus(index)[:-2]}): {code}, pid=77\n")

    def dcgm(self, verdict, index=None, system="PCIe"):
        """Installs dcgmi, which says Healthy, Warning or Failure, and may name a GPU."""
        self._install("dcgmi", _PRINTER)
        gpu = "" if index is None else f"| GPU | |\n| -> {index} | {verdict} |\n"
        errors = f"|    -> Errors | |\n|       -> {system} system | {verdict} |\n"
        incident = "" if verdict == "Healthy" else gpu + errors
        self._write("dcgmi", "output", f"| Overall Health            | {verdict}     |\n{incident}")

    def _install(self, tool, body):
        (self.folder / f"{tool}.d").mkdir(parents=True, exist_ok=True)
        (self.folder / tool).write_text(_PRELUDE + body)
        (self.folder / tool).chmod(0o755)

    def _write(self, tool, name, text):
        draft = self.folder / f"{tool}.d/draft"
        draft.write_text(text)
        draft.replace(draft.with_name(name))

    def _set(self, index, field, value):
        self._cells[index, field] = value
        self._publish()

    def _bus(self, index):
        return f"00fe:{0x10 + index:02x}:00.0"  # a domain that no real device has

    def _present(self):
        return [index for index in range(self.count) if index not in self._gone | self._fallen]

    def _number(self, index):
        """Returns the index that the tool now gives a GPU."""
        return index - sum(gone < index for gone in self._gone)

    def _publish(self):
        getattr(self, f"_publish_{self.vendor}")(self._present())

    def _table(self, indices, row, plain_columns):
        fields = list(row(0))[: plain_columns if self._plain else None] if self.count else ["name"]
        rows = [[self._cells.get((index, field), row(index)[field]) for field in fields] for index in indices]
        self._write_rows("table", [fields, *rows])

    def _write_rows(self, name, rows):
        self._write(self._tool, name, "".join("|".join(map(str, cells)) + "\n" for cells in rows))

    def _publish_nvidia(self, indices):
        def row(index):
            percent, used = self._readings.get(index, (0, 0))
            return {
                "name": self._models[index][0],
                "memory.total": self._models[index][1],
                "uuid": self.uuids[index],
                "driver_version": "570.1",
                "index": self._number(index),
                "pci.bus_id": "0000" + self._bus(index).upper(),
                "compute_cap": "9.0",
                "ecc.errors.uncorrected.volatile.total": 0,
                "gpu_uuid": self.uuids[index],
                "remapped_rows.pending": 0,
                "remapped_rows.failure": 0,
                "fabric.state": "[N/A]",
                "fabric.status": "[N/A]",
                "mig.mode.current": "Enabled" if index in self._slices else "Disabled",
                "utilization.gpu": _or_unknown(None if index in self._slices else percent),
                "memory.used": _or_unknown(used),
            }

        def links(index):
            island = [peer * self._islands // self.count for peer in range(self.count)]
            cells = [
                " X " if peer == index else "NV18" if island[peer] == island[index] else "SYS"
                for peer in indices
            ]
            return (
                "\t".join([f"GPU{self._number(index)}", *cells, "PIX", "0-47", str(island[index]), "", "N/A"])
                + "\n"
            )

        self._table(indices, row, 4)
        header = (
            "".join(f"\tGPU{self._number(index)}" for index in indices)
            + "\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n"
        )
        self._write(self._tool, "topology", header + "".join(map(links, indices)) if self._islands else "")
        self._write(self._tool, "list", "".join(map(self._listing, indices)))
        document = _element("nvidia_smi_log", *map(self._xml, indices))
        self._write(self._tool, "xml", f'<?xml version="1.0" ?>\n{document}\n')
        # A process on a slice is listed under the whole GPU's UUID.
        rows = [
            [self.uuids[each.gpu], each.pid, *[each.name] * 2, *[_or_unknown(each.memory_mib)] * 2]
            for each in self._processes
            if "C" in each.kind and each.gpu in indices
        ]
        fields = ["gpu_uuid", "pid", "name", "process_name", "used_memory", "used_gpu_memory"]
        self._write_rows("processes", [fields, *rows])

    def _listing(self, index):
        lines = [f"GPU {self._number(index)}: {self._models[index][0]} (UUID: {self.uuids[index]})\n"]
        for number, (_, profile, name) in enumerate(self._slices.get(index, [])):
            lines.append(f"  MIG {profile:<11} Device {number:2}: (UUID: {name})\n")
        return "".join(lines)

    def _xml(self, index):
        def instance(place):
            ids = ("N/A", "N/A") if place is None else (7 + place, 0)
            return dict(zip(("gpu_instance_id", "compute_instance_id"), ids, strict=True))

        slices = [
            _element("mig_device", index=number, **instance(place))
            for number, (place, _, _) in enumerate(self._slices.get(index, []))
        ]
        processes = [
            _element(
                "process_info",
                **instance(each.slice),
                pid=each.pid,
                type=each.kind,
                process_name=each.name,
                used_memory="N/A" if each.memory_mib is None else f"{each.memory_mib} MiB",
            )
            for each in self._processes
            if each.gpu == index
        ]
        parts = _element("mig_devices", *slices or ["None"]), _element("processes", *processes)
        return _element("gpu", *parts, product_name=self._models[index][0], uuid=self.uuids[index])

    def _publish_intel(self, indices):
        def row(index):
            plain = {"name": self.name, "memory.total": self.memory_mib, "index": self._number(index)}
            return {**plain, "uuid": self._ids[index], "bus_id": self._bus(index), "module_id": index}

        self._table(indices, row, 3)

    def _publish_amd(self, indices):
        gpus = [
            {
                "gpu": self._number(index),
                "asic": {
                    "market_name": self._models[index][0],
                    "asic_serial": f"0x{self._ids[index].hex[:16]}",
                },
                "bus": {"bdf": self._bus(index)},
                "vram": {"size": {"value": self._models[index][1], "unit": "MB"}},
            }
            for index in indices
        ]
        self._write(self._tool, "output", json.dumps({"gpu_data": gpus}))

        def process_list(index):
            found = [
                {
                    "name": each.name,
                    "pid": each.pid,
                    "memory_usage": {"vram_mem": {"value": (each.memory_mib or 0) << 20, "unit": "B"}},
                }
                for each in self._processes
                if each.gpu == index
            ]
            return [{"process_info": info} for info in found or ["No running processes detected"]]

        lists = [{"gpu": self._number(index), "process_list": process_list(index)} for index in indices]
        self._write(self._tool, "processes", json.dumps(lists))

    def _publish_tenstorrent(self, indices):
        chips = [
            {
                "board_info": {
                    "board_type": f"{self.name} {side}",
                    "board_id": self._ids[index].hex,
                    "bus_id": bus,
                }
            }
            for index in indices
            for side, bus in (("L", self._bus(index)), ("R", "N/A"))[: 2 if self.name == "n300" else 1]
        ]
        self._write(self._tool, "output", json.dumps({"device_info": chips}))

    def _publish_google(self, indices):
        rows = (f"| /dev/vfio/{index} | TPU {self.name} chip | 1 | None |\n" for index in indices)
        self._write(self._tool, "output", "TPU Chips\n" + "".join(rows))
