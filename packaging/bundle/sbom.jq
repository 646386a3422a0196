# Takes cargo's metadata of crates, and gives a CycloneDX 1.5 document.

def component($type; $name; $version; $purl):
  {$type, "bom-ref": $purl, $name, $version, $purl};

def licensed($expression):
  if $expression then .licenses = [{expression: ($expression | gsub(" ?/ ?"; " OR "))}] else . end;

def found_in($places):
  .properties = [$places[] | {name: "bulkhead:found-in", value: .}];

def crates:
  .[] | .license as $licence
  | component("library"; .name; .version; "pkg:cargo/\(.name)@\(.version | @uri)")
  | licensed($licence) | found_in(["bin/bulkhead"]);

def debian_packages:
  $debian | split("\n") | map(select(. != "") | split(" ")) | group_by(.[1:])[]
  | map(.[0]) as $places | .[0] as [$_, $name, $version, $architecture]
  | component("library"; $name; $version;
      "pkg:deb/debian/\($name | @uri)@\($version | @uri)?arch=\($architecture)&distro=debian-12")
  | found_in($places);

# PyPI's packages may give their licence in words.
def sdks:
  $sdks | split("\n") | map(select(. != "")) | unique[] | split(" ") | (.[3:] | join(" ")) as $licence
  | . as [$registry, $name, $version]
  | component("library"; $name; $version; "pkg:\($registry)/\($name | sub("^@"; "%40"))@\($version | @uri)")
  | if $registry == "npm" then licensed($licence) elif $licence != "" then .licenses = [{license: {name: $licence}}] else . end
  | found_in(["sdks"]);

def firecracker:
  select($firecracker != "")
  | component("application"; "firecracker"; $firecracker; "pkg:github/firecracker-microvm/firecracker@v\($firecracker)")
  | licensed("Apache-2.0") | found_in(["firecracker"]);

{
  bomFormat: "CycloneDX",
  specVersion: "1.5",
  version: 1,
  metadata: {
    timestamp: (now | todate),
    component: (component("application"; "bulkhead"; $version; "pkg:generic/bulkhead@\($version)") | licensed("Apache-2.0"))
  },
  components: [firecracker, crates, debian_packages, sdks]
}
